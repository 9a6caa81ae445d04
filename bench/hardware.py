"""One line on what a figure was measured on."""

import torch

from mtp.evaluate.environment import environment


def describe(device):
    device = torch.device(device)
    machine = environment(device)
    threads = [f"{machine['threads']} threads"] if device.type == "cpu" else []
    versions = [f"{name} {version}" for name, version in machine["versions"].items()]
    return ", ".join([machine["hardware"], *threads, *versions])
