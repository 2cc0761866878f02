"""Drawing, plots, tables and HTML reports."""
