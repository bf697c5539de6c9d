"""Tables that BigQuery only reads: their sources, finding the current file, refreshing and watching."""
