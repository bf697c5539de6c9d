"""Run a DAG in this process, for tests and the demo."""
