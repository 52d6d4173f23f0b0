from uniaction_jax.cli import main

main()
