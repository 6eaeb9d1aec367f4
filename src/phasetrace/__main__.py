"""Run the command line as `python -m phasetrace`."""

from phasetrace.cli import main

if __name__ == "__main__":
    main()
