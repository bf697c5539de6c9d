"""The only code that calls Google's clients: timeouts, retries and error translation."""
