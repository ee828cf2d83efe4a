from scorer.compare.cli import main

main()
