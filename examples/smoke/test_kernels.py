import numpy as np

import tilefuzz


@tilefuzz.target("softmax", knobs={"tile": [32, 128]})
def online_softmax(x, tile):
    x = x.astype(np.float32)
    peak, total = x[:, :1], 0
    for start in range(0, x.shape[1], tile):
        part = x[:, start : start + tile]
        new_peak = np.maximum(peak, part.max(-1, keepdims=True))
        total = total * np.exp(peak - new_peak) + np.exp(part - new_peak).sum(-1, keepdims=True)
        peak = new_peak
    return np.exp(x - peak) / total


test_online_softmax = tilefuzz.smoke(online_softmax, cases=200)
