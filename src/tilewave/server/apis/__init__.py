"""One file for each API: it reads a body into a query, and writes replies and errors in its own form."""
