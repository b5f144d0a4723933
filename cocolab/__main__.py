from cocolab.cli import main

main()
