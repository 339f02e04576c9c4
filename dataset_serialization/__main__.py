"""`python -m dataset_serialization`."""

from dataset_serialization._cli import main

if __name__ == "__main__":
    main.run()
