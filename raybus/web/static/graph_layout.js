// Layered layout of a directed graph. An edge gets a dummy vertex in each layer that it passes, so it crosses no node.

const LAYER_SPACING_PX = 98;
const VERTEX_GAP_PX = 22;
const MARGIN_PX = 24;
const SWEEP_COUNT = 8;

/**
 * Set `x` and `y` on `nodes`, which have `width` and `height`, and `points` on `edges`, which have `from` and `to`.
 * A self-loop gets no `points`. Returns the `width` and `height` of the drawing.
 */
export function layOutGraph(nodes, edges) {
  const topologicalOrder = [];
  const visitStates = new Map();
  function visitNode(node) {
    if (visitStates.has(node)) return;
    visitStates.set(node, "visiting");
    for (const edge of edges.filter(({ from }) => from === node)) {
      edge.isBackEdge = visitStates.get(edge.to) === "visiting";
      visitNode(edge.to);
    }
    visitStates.set(node, "visited");
    topologicalOrder.unshift(node);
  }
  nodes.forEach(visitNode);

  const nonLoopEdges = edges.filter((edge) => edge.from !== edge.to);
  const getEndpoints = (edge) => (edge.isBackEdge ? [edge.to, edge.from] : [edge.from, edge.to]);
  for (const node of topologicalOrder) {
    const incomingEndpoints = nonLoopEdges.map(getEndpoints).filter(([, lowerNode]) => lowerNode === node);
    node.layer = Math.max(0, ...incomingEndpoints.map(([upperNode]) => upperNode.layer + 1));
  }
  const layers = [];
  const addToLayer = (vertex) => (layers[vertex.layer] ??= []).push(Object.assign(vertex, { predecessors: [], successors: [], x: 0 }));
  nodes.forEach(addToLayer);
  for (const edge of nonLoopEdges) {
    const [upperNode, lowerNode] = getEndpoints(edge);
    edge.vertices = [upperNode];
    for (let layer = upperNode.layer + 1; layer <= lowerNode.layer; layer++) {
      const vertex = layer === lowerNode.layer ? lowerNode : { layer, width: 16, height: 54 };
      if (vertex !== lowerNode) addToLayer(vertex);
      vertex.predecessors.push(edge.vertices.at(-1));
      edge.vertices.at(-1).successors.push(vertex);
      edge.vertices.push(vertex);
    }
  }

  for (let sweep = 0; sweep <= SWEEP_COUNT; sweep++) {
    for (const layer of sweep % 2 ? layers.toReversed() : layers) alignLayer(layer, sweep % 2 ? "successors" : "predecessors");
  }
  const vertices = layers.flat();
  const left = Math.min(...vertices.map((vertex) => vertex.x - vertex.width / 2));
  const top = MARGIN_PX + Math.max(...layers[0].map((vertex) => vertex.height / 2));
  for (const vertex of vertices) Object.assign(vertex, { x: vertex.x - left + MARGIN_PX, y: top + vertex.layer * LAYER_SPACING_PX });
  routeEdges(nonLoopEdges);
  const getExtent = (axis, dimension) => Math.max(...vertices.map((vertex) => vertex[axis] + vertex[dimension] / 2)) + MARGIN_PX;
  return { width: getExtent("x", "width"), height: getExtent("y", "height") };
}

const computeMean = (numbers) => numbers.reduce((sum, number) => sum + number, 0) / numbers.length;

/** Move each vertex of `layer` toward the barycenter of its neighbors in `direction`, without overlaps. */
function alignLayer(layer, direction) {
  for (const vertex of layer) {
    vertex.targetX = vertex[direction].length ? computeMean(vertex[direction].map((neighbor) => neighbor.x)) : vertex.x;
  }
  layer.sort((a, b) => a.targetX - b.targetX);
  let nextFreeX = -Infinity;
  for (const vertex of layer) {
    vertex.x = Math.max(vertex.targetX, nextFreeX + vertex.width / 2);
    nextFreeX = vertex.x + vertex.width / 2 + VERTEX_GAP_PX;
  }
  const meanOffset = computeMean(layer.map((vertex) => vertex.x - vertex.targetX));
  for (const vertex of layer) vertex.x -= meanOffset;
}

/** Set the `points` of `edges`. Ports are distributed along a node's top and bottom, ordered by the adjacent vertex. */
function routeEdges(edges) {
  function getPortX(edge, endIndex, adjacentIndex) {
    const node = edge.vertices.at(endIndex);
    const nodeEdges = edges
      .filter(({ vertices }) => vertices.at(endIndex) === node)
      .sort((a, b) => a.vertices.at(adjacentIndex).x - b.vertices.at(adjacentIndex).x);
    return node.x + (nodeEdges.indexOf(edge) - (nodeEdges.length - 1) / 2) * Math.min(72, (node.width * 0.9) / nodeEdges.length);
  }
  for (const edge of edges) {
    const points = edge.vertices.flatMap(({ x, y, height }) => [[x, y - height / 2], [x, y + height / 2]]).slice(1, -1);
    points[0][0] = getPortX(edge, 0, 1);
    points.at(-1)[0] = getPortX(edge, -1, -2);
    edge.points = edge.isBackEdge ? points.reverse() : points;
  }
}
