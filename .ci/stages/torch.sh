# PyTorch's own tests of torch.distributed, on our backend.

enter main
pip_install -e ".[test]" "${torch[@]}"
python3 -m tests.torch.upstream "$@"
