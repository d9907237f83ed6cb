"""`python -m emaopt`, which is the `emaopt` command."""

from emaopt.cli import main

if __name__ == "__main__":
    main()
