from distrepro.cli import main

main()
