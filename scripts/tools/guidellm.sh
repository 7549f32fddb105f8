#!/usr/bin/env bash
# Installs guidellm, a benchmark for OpenAI-compatible servers: bash scripts/tools/guidellm.sh FOLDER
# FOLDER/bin/python borrows torch, transformers and all else that it can from .venv.
set -euo pipefail

folder=$1
.venv/bin/python -m venv --clear --without-pip "$folder"
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
.venv/bin/python -c "$packages" >"$("$folder/bin/python" -c "$packages")/borrowed.pth"

# What only its mock server needs is left out.
"$folder/bin/python" -m pip install --quiet --no-deps --no-compile \
    guidellm==0.8.1 aiologic==0.17.1 click==8.4.2 culsans==0.10.0 datasets==5.2.0 dill==0.4.1 \
    Faker==40.83.0 ftfy==6.3.1 h2==4.4.1 hpack==4.2.0 httpcore==1.0.9 httpx==0.29.0 \
    hyperframe==6.2.1 loguru==0.8.0 more-itertools==11.2.1 msgpack==1.2.4 multiprocess==0.70.19 \
    pandas==3.1.2 pyarrow==27.0.0 pydantic-settings==2.16.4 python-dotenv==1.2.4 tabulate==0.10.0 \
    wcwidth==0.9.6 websockets==17.4 wrapt==2.5.2
