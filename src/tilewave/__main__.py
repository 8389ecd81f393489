from tilewave.cli import main

main()
