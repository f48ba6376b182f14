"""Runs SQL in DuckDB, and prints the rows of its last statement as JSON."""

import json
import sys

import duckdb

print(json.dumps(duckdb.execute(sys.argv[1]).fetchall(), default=float))
