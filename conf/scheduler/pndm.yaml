name: pndm
