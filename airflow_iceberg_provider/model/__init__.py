"""Values without I/O: ids, URIs, schemas, SQL text and errors."""
