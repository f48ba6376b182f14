"""Runs each script of this folder as a job of jobs/serve.py."""

import functools
import runpy
import sys
from pathlib import Path

# Imported before the jobs are forked, which saves each of them the time.
import timm  # noqa: F401
import torchmetrics.classification  # noqa: F401
from transformers import BertModel, GPT2Model, LlamaModel, Trainer  # noqa: F401


def run(name, *arguments):
    sys.argv = [str(Path(__file__).with_name(f"{name}.py")), *arguments]
    runpy.run_path(sys.argv[0], run_name="__main__")


def trainer_evaluation():
    run("trainer", "--vocab", "1024", "--steps", "4", "--eval-batches", "30")


def __getattr__(name):
    return functools.partial(run, name)
