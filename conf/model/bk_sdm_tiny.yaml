name: bk_sdm_tiny
hub_id: nota-ai/bk-sdm-tiny
resolution: 512
steps: 25
guidance: 7.5
