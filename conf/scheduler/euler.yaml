name: euler
