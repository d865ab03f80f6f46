import sys

from fused_peft.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
