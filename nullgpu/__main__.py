from nullgpu.cli import main

main(prog_name="nullgpu")
