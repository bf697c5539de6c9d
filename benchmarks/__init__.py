"""This provider beside the stock Google provider, on the sandbox. See docs/performance.md."""
