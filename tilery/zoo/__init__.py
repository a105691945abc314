"""Networks written in the DSL."""
