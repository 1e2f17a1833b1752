name: dpms
