"""llama.cpp's llama-bench, or a fork's, as a peer with our number of threads."""

import json
import shlex
import subprocess

import torch


def add_peer_option(parser, help):
    parser.add_argument(
        "--peer", type=_peer, action="append", default=[], metavar="NAME=COMMAND", help=help
    )


def _peer(text):
    name, _, command = text.partition("=")
    return name, shlex.split(command)


def results(words, file):
    """Return the record of each test that it ran."""
    command = [*words, "-m", file, "-t", str(torch.get_num_threads()), "-o", "json"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return json.loads(output[output.index("[") :])
