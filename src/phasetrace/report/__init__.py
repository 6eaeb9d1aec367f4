"""Words and draws what `analysis` finds in a run: the report's page, its sentences, tables and charts."""
