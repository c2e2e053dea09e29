from tilefuzz.fuzz.cli.app import main

main()
