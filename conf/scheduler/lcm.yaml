name: lcm
