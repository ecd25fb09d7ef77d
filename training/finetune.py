"""`hf-vit train` as a script: accelerate launch training/finetune.py DATA [options]"""

import sys

from hf_vit.cli import run

if __name__ == "__main__":
    run(["train", *sys.argv[1:]])
