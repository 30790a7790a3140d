from fourstroke.cli.main import main

main()
