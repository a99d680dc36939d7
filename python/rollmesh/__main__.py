from rollmesh.cli import main

main()
