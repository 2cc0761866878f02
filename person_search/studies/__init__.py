"""The papers' experiments. Each returns a `Study`: a table and a plot."""
