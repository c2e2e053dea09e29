from tilefuzz.fuzz.cli import main

main()
