# A real trace, loaded by Perfetto's own trace processor. The machine must have node.

enter perfetto
pip_install . perfetto==0.59.1 viztracer==1.1.1
python3 -m tests.platforms.load_in_perfetto
