name: lcm
hub_id: SimianLuo/LCM_Dreamshaper_v7
resolution: 768
steps: 4
guidance: 8.0
