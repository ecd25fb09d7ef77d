"""`hf-vit train` as a script: accelerate launch training/finetune.py DATA [options]"""

import sys

from hf_vit.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
