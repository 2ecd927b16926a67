"""Installs this checkout into a hosted notebook, with the CUDA extra that suits its torch. Each lesson runs it."""

import shutil
import subprocess
import sys
from pathlib import Path

folder = Path(__file__).resolve().parent
# In another process, so that this one has not yet loaded a NumPy that pip may replace.
cuda = subprocess.getoutput(f'"{sys.executable}" -c "import torch; print(torch.version.cuda)"').partition(".")[0]
compiler = f"cu{cuda}" if cuda in ("12", "13") and shutil.which("nvidia-smi") else "torch"
subprocess.check_call([sys.executable, "-m", "pip", "install", "-q", f"{folder.parent}[notebooks,{compiler}]"])
sys.path.insert(0, str(folder))
print("Installed. If an import now fails, restart the notebook's session, and run it again.")
