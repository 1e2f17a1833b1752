name: euler_a
