PYTHON ?= python3

.PHONY: demo test lint bench faults

demo: .venv-demo/ready
	@.venv-demo/bin/relay demo

test: .venv/ready
	.venv/bin/pytest -q -n 3 --dist worksteal --durations 10 $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/ready
	.venv/bin/pip install -q -r benchmarks/requirements.txt
	.venv/bin/python -m benchmarks $(ARGS)

faults: .venv/ready
	.venv/bin/python -m tests.faults --profile long $(ARGS)

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install -q -e .
	@touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -e '.[test,lint]'
	@touch $@
