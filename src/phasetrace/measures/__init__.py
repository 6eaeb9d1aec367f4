"""Measures: functions of one checkpoint that return rows of metrics. `base.py` defines the interface."""
