"""Measurements. They use the test servers, and each makes and drops its own database."""
