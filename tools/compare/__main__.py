"""`python tools/compare` runs this file outside its package, so it imports the package first."""

import sys
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    sys.path.insert(0, str(folder.parent))
    sys.exit(import_module(f"{folder.name}.commands").main(sys.argv[1:]))
