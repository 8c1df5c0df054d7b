import pytest
import torch

needs_whole_graphs = pytest.mark.skipif(torch.__version__ < "2.11", reason="older torch breaks the graph at a Batch")
needs_newer_dtypes = pytest.mark.skipif(torch.__version__ < "2.11", reason="older torch cannot save or pad this dtype")
