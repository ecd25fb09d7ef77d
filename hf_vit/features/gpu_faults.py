"""Why an NVIDIA GPU that is there cannot be used, and what to install."""

import re

import torch

# The newest build that still has kernels for Pascal and Volta, and runs on any CUDA 12 driver.
OLDER_BUILD = (
    "pip install --force-reinstall torch torchvision "
    "--index-url https://download.pytorch.org/whl/cu126"
)


def driver_fault() -> str | None:
    """For a machine where PyTorch finds no GPU. None if it simply has none."""
    if torch.version.cuda is None:
        return None
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        if re.search("too old|driver version is insufficient", str(error)):
            return (
                f"The NVIDIA driver is too old for this PyTorch, which has CUDA "
                f"{torch.version.cuda}. Update the driver, or run: {OLDER_BUILD}"
            )
    return None


def kernel_fault(index: int) -> str | None:
    """None if this PyTorch has kernels that the GPU can run."""
    major, minor = torch.cuda.get_device_capability(index)
    own, built = 10 * major + minor, torch.cuda.get_arch_list()
    levels = [(kind, int(level)) for kind, level in re.findall(r"(sm|compute)_(\d+)", str(built))]
    # Binary code runs within its own generation, and PTX on any later one too.
    if not levels or any(
        n <= own and (kind == "compute" or n // 10 == major) for kind, n in levels
    ):
        return None
    is_old = own < max(level for _, level in levels)
    advice = f"Run: {OLDER_BUILD}" if is_old else "Install a newer PyTorch."
    return f"This PyTorch has no kernels for the {torch.cuda.get_device_name(index)}. {advice}"
