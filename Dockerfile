# The image of the three-service example. See the profile "example" in docker-compose.yml.
FROM python:3.13-slim

WORKDIR /app
COPY . .
RUN pip install --no-cache-dir ".[postgres,rabbitmq]" fastapi uvicorn

USER nobody
ENTRYPOINT ["python", "-m", "examples.fulfilment"]
