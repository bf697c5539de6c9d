"""Tables that BigQuery writes: create, alter, load, export, drop, and the job chain."""
