"""`python -m hotset`."""

from hotset.cli import main

main()
