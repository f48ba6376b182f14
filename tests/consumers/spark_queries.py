"""Runs each argument as SQL in a local Spark, with its paths written as the manual says, and prints the rows as JSON."""

import json
import os
import re
import sys

from pyspark.sql import SparkSession

os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
options = {"spark.ui.enabled": "false", "spark.driver.host": "127.0.0.1", "spark.sql.shuffle.partitions": "2"}
spark = SparkSession.builder.master("local[1]").config(map=options).getOrCreate()
queries = [re.sub(r"'(tables/\w+)/\*\.parquet'", rf"parquet.`{os.getcwd()}/\1`", query) for query in sys.argv[1:]]
print(json.dumps([spark.sql(query).collect() for query in queries]))
