"""`python -m gpumemtrace install-kernel`, which has to run in the Python that the kernel is for."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
import tempfile

from . import _program
from ._errors import Error


def install_kernel(arguments: argparse.Namespace) -> None:
    if importlib.util.find_spec("ipykernel") is None:
        raise Error(f"{sys.executable} has no ipykernel: `pip install ipykernel`")
    from ipykernel.kernelspec import make_ipkernel_cmd, write_kernel_spec
    from jupyter_client.kernelspec import KernelSpecManager

    recorder = ["run", "--quiet", *arguments.run_options]
    # A mistake in the options would otherwise show only as a kernel that dies.
    _program.run(*recorder, "--", "true")
    kernel = make_ipkernel_cmd(extra_arguments=["--ext=gpumemtrace"])
    specification = {"argv": [_program.path(), *recorder, "--", *kernel], "display_name": arguments.display_name}
    with tempfile.TemporaryDirectory() as folder:
        source = write_kernel_spec(os.path.join(folder, "kernel"), overrides=specification)
        is_users = arguments.prefix is None
        installed = KernelSpecManager().install_kernel_spec(source, arguments.name, is_users, prefix=arguments.prefix)
    print(f"Installed the kernel '{arguments.display_name}' in {installed}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpumemtrace")
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "install-kernel", help="install a Jupyter kernel of this Python that is recorded"
    )
    command.add_argument("--name", default="gpumemtrace", help="its name for `jupyter kernelspec`")
    command.add_argument("--display-name", default="Python (gpumemtrace)", help="its name in the menu of kernels")
    command.add_argument("--prefix", help="install under this folder, such as an environment's, and not for this user")
    command.add_argument("run_options", nargs="*", metavar="OPTION", help="after `--`, options of `gpumemtrace run`")
    try:
        install_kernel(parser.parse_args())
    except (Error, OSError, ValueError) as error:
        parser.exit(2, f"gpumemtrace: {error}\n")


if __name__ == "__main__":
    main()
