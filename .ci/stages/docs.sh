# The manual's site, which must build with no warning.

enter docs
pip_install ".[docs]"
python3 -m sphinx -W --quiet docs "$scratch/site"
