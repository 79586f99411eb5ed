# PyTorch's own tests of torch.distributed, with our backend in gloo's place.

enter main
pip_install -e ".[test]" "${torch[@]}"
trio-collective as-gloo python3 -m tests.torch.upstream "$@"
