from scorer.dataset.cli import main

main()
